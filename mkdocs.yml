site_name: genai-ops
site_dir: build/manual
use_directory_urls: false
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.superfences
  - tables
  - toc: { permalink: true }
hooks: [tools/manual.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            heading_level: 3
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_signature_annotations: true
            show_source: false
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - index.md
  - install.md
  - Run a model:
      [models.md, accelerate.md, checkpoints.md, moe.md, training.md, integrations.md, export.md]
  - Choose a recipe: [quality.md, low-bit.md]
  - Call a kernel:
      - ops.md
      - gemm.md
      - grouped.md
      - routing.md
      - quantize.md
      - low-bit-ops.md
      - tbe.md
      - bucketize.md
      - explain.md
      - migration.md
  - Link the library: [c-interface.md, engines.md]
  - Benchmark: [benchmarks.md, performance.md, tuning.md]
  - Back ends: [support.md, backends.md, amd.md, nvidia.md, simulator.md]
  - Bump CK: [bump.md, bump-example.md]
  - Contribute: [development.md, design.md]
  - Reference: [api.md, api-ops.md, api-c.md, glossary.md]
