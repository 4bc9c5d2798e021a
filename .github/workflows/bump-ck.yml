name: Bump CK

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency: bump-ck

jobs:
  # It compiles and runs the candidate's code, so it gets no right to write.
  bump:
    runs-on: ubuntu-latest
    container: debian:12
    timeout-minutes: 120
    steps:
      - run: apt-get update && apt-get install -y --no-install-recommends bzip2 ca-certificates curl g++ git make python3-dev python3-venv
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: make CK=ON CUTLASS=OFF toolchains && make CK=ON CUTLASS=OFF setup
      - run: .venv/bin/genai-ops bump ck develop --out build/bump
      - run: git diff HEAD --full-index --ignore-submodules=dirty > build/bump/pin.patch
      - if: ${{ !cancelled() && hashFiles('build/bump/report.md') != '' }}
        run: cat build/bump/report.md >> "$GITHUB_STEP_SUMMARY"
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: bump
          path: build/bump

  pull-request:
    needs: bump
    runs-on: ubuntu-latest
    permissions:
      contents: write
      pull-requests: write
    steps:
      - uses: actions/checkout@v5
      - uses: actions/download-artifact@v4
        with:
          name: bump
          path: build/bump
      - env:
          GH_TOKEN: ${{ github.token }}
        run: |
          [ -s build/bump/pin.patch ] || exit 0
          git apply --cached --include=.gitmodules --include='third_party/*' build/bump/pin.patch
          git -c user.name='github-actions[bot]' \
            -c user.email='41898282+github-actions[bot]@users.noreply.github.com' commit -m 'Bump CK'
          git push --force origin HEAD:refs/heads/bump-ck
          if [ "$(gh pr list --head bump-ck --json number --jq length)" = 0 ]; then
            gh pr create --head bump-ck --title 'Bump CK' --body-file build/bump/report.md
          else
            gh pr edit bump-ck --body-file build/bump/report.md
          fi
