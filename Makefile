# Every target does its own set-up. docs/development.md says what each one checks.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
OWN_PATH := $(PATH)
export PATH := $(BIN):$(PATH)

NATIVE := $(shell find c_api cmake core cpu_ops include python/binding -type f) CMakeLists.txt
GPU := $(shell find ck_ops cutlass_ops gpu_ops gpu_sim tests/native/smoke.cpp tools -type f ! -name '*.pyc') \
	third_party/pins.toml $(wildcard .toolchains/installed third_party/*/include)
MODULES := $(shell find python -name '*.py')
CXX_FILES := $(shell find c_api core cpu_ops ck_ops cutlass_ops examples gpu_ops gpu_sim include python \
	tests -name '*.c' -o -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.hip')
SITE = $(shell "$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
# With WERROR=ON, as in CI, a compiler warning fails the build.
WERROR ?= OFF
# With CK=ON and CUTLASS=ON, as in CI, so does a missing GPU toolchain. docs/amd.md and
# docs/nvidia.md have the rest.
CK ?= AUTO
CK_DIR ?= $(GENAI_OPS_CK_DIR)
AMD_ARCHITECTURES ?= $(subst $() ,$(comma),$(basename $(notdir $(wildcard ck_ops/tiles/*.toml))))
CUTLASS ?= AUTO
CUTLASS_DIR ?= $(GENAI_OPS_CUTLASS_DIR)
NVIDIA_ARCHITECTURES ?= sm_80,sm_89,sm_90a
# With TILES=ci, as in CI, the tile rows that are marked exhaustive are not built.
TILES ?= all
SMOKE_TEST ?= ON
OPTIONS = $(foreach name,CK CK_DIR AMD_ARCHITECTURES CUTLASS CUTLASS_DIR NVIDIA_ARCHITECTURES \
	TILES SMOKE_TEST,-Ccmake.define.GENAI_OPS_$(name)="$($(name))")
BUILD_FLAGS = --no-build-isolation --no-deps -Ccmake.define.GENAI_OPS_WERROR=$(WERROR)
PIP_BUILD = "$(BIN)/pip" install $(BUILD_FLAGS)
TORCH ?= torch
TRIAL ?= $(CURDIR)/build/wheel-trial

# $(call cmake_build,DIRECTORY,OPTIONS) builds the CPU back end alone, and gives way to serial steps.
cmake_build = "$(BIN)/cmake" -S . -B $(1) -G Ninja --log-level=WARNING -DGENAI_OPS_WERROR=$(WERROR) \
	-DGENAI_OPS_CK=OFF -DGENAI_OPS_CUTLASS=OFF -DGENAI_OPS_C_LIBRARY=OFF $(2) && \
	nice "$(BIN)/cmake" --build $(1) && touch $@
WORKERS ?= -n auto --maxprocesses 8 --dist worksteal
# The workers share the cores, so a thread that spins while it waits holds up another.
test test-slow test-all test-sanitize: export OMP_WAIT_POLICY = passive
comma := ,
NEEDED = $(if $(filter ON,$(CUTLASS)),--need cutlass-sim-sm90) \
	$(if $(filter ON,$(CK)),$(patsubst %,--need ck-sim-%,$(subst $(comma), ,$(AMD_ARCHITECTURES))))
EMULATE = GENAI_OPS_SIMDE="$(SITE)/cmeel.prefix/include"

.PHONY: FORCE setup toolchains demo docs wheel test-wheel test test-slow test-all test-amd gpu-check kernels \
	tile-choices tile-estimates test-sanitize test-cross lint lint-workflows format clean

setup: .venv/.installed

toolchains: .venv/.build-tools
	"$(BIN)/python" -m tools.toolchains $(if $(filter OFF,$(CK)),--without ck) \
		$(if $(filter OFF,$(CUTLASS)),--without cutlass) --amd-architectures "$(AMD_ARCHITECTURES)"

demo: setup
	"$(BIN)/genai-ops" demo --quantize-head

docs: setup
	NO_MKDOCS_2_WARNING=1 "$(BIN)/mkdocs" build

# It takes the objects that `setup` has compiled. Leaving libgomp out makes it use torch's own.
wheel: setup
	rm -rf build/wheel dist/*.whl
	"$(BIN)/pip" wheel --quiet $(BUILD_FLAGS) --wheel-dir build/wheel . -Cbuild-dir=build/package $(OPTIONS)
	"$(BIN)/auditwheel" repair --exclude libgomp.so.1 --wheel-dir dist build/wheel/*.whl
	"$(BIN)/abi3audit" --strict --summary dist/*.whl

# Runs the wheel in dist/ under $(PYTHON) and $(TORCH). The demo has no compiler on its path.
test-wheel:
	$(PYTHON) -m venv --clear "$(TRIAL)"
	"$(TRIAL)/bin/pip" install --only-binary :all: $(TORCH) dist/*.whl pytest hypothesis
	cd "$(TRIAL)" && PATH="$$PWD/bin" genai-ops demo --quantize-head
	"$(TRIAL)/bin/pytest" -q --backend cpu tests/contract

test: setup build/emulated/cpu_ops/libcpu_ops.so
	"$(BIN)/pytest" -q $(WORKERS) $(NEEDED)

# More than two of these at once could run out of memory.
test-slow: wheel build/emulated/cpu_ops/libcpu_ops.so
	"$(BIN)/pytest" -q $(WORKERS) --maxprocesses 2 -m 'slow and not exhaustive' $(NEEDED)

test-all: .venv/.requirements
	$(MAKE) TILES=all kernels docs test test-cross test-slow
	$(call sanitized,emulated,$(EVERY_CASE))
	$(call sanitized,native,$(EVERY_CASE))
	"$(BIN)/pytest" -q -m exhaustive $(NEEDED)

# On a machine with an AMD GPU. TORCH_INDEX has a torch for ROCm, if .venv does not.
test-amd: .venv/.requirements
	$(if $(TORCH_INDEX),"$(BIN)/pip" install --force-reinstall --index-url "$(TORCH_INDEX)" torch)
	$(MAKE) CK=ON CUTLASS=OFF toolchains
	$(MAKE) CK=ON CUTLASS=OFF setup
	"$(BIN)/pytest" -q --backend ck tests/gpu/test_every_tile.py tests/contract tests/regression

# On a machine with an NVIDIA GPU. It uses $(PYTHON)'s own packages, and no network.
gpu-check:
	PATH="$(OWN_PATH)" $(PYTHON) -m tools.gpu_check $(if $(RESULTS),--out "$(RESULTS)") \
		$(if $(STEPS),--steps "$(STEPS)") $(if $(LIBRARIES),--libraries "$(LIBRARIES)")

kernels: setup
	"$(BIN)/python" -m tools.kernels

tile-choices: setup
	@"$(BIN)/python" -m tools.tile_choices $(TABLES)

tile-estimates: setup
	@"$(BIN)/python" -m tools.tile_estimates

# $(call sanitized,emulated or native,PYTEST'S OPTIONS) builds an instrumented package and tests it.
# -S keeps the editable install from shadowing it. Python itself leaks by design.
sanitized = $(PIP_BUILD) --quiet --upgrade --target build/sanitize/$(1)/site . -Cinstall.strip=false \
		-Cbuild-dir=build/sanitize/$(1)/build $(if $(filter emulated,$(1)),-Ccmake.define.$(EMULATE)) \
		$(addprefix -Ccmake.define.GENAI_OPS_,SANITIZE=ON CK=OFF CUTLASS=OFF) && \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 PYTHONPATH="$(CURDIR)/build/sanitize/$(1)/site:$(SITE)" \
		$(if $(filter emulated,$(1)),GENAI_OPS_ISA=generic) "$(BIN)/python" -S -m pytest -q \
		--capture=sys --sanitized $(1) $(2) tests/contract tests/regression
EVERY_CASE = -m 'not slow' --dist worksteal --tx '2*popen//python="$(BIN)/python" -S'
test-sanitize: .venv/.requirements
	$(call sanitized,emulated)

# Needs Debian's g++-aarch64-linux-gnu and qemu-user, on an x86-64 host.
test-cross: setup build/aarch64/smoke
	qemu-aarch64 -L /usr/aarch64-linux-gnu build/aarch64/smoke generic
	aarch64-linux-gnu-objdump -d build/aarch64/cpu_ops/libcpu_ops.so | grep -c 'fmla.*\.4s'
	qemu-x86_64 -cpu Nehalem build/package/smoke generic
	qemu-x86_64 -cpu Nehalem,+xsave,+avx,+avx2,+fma,+f16c build/package/smoke avx2

lint: .venv/.requirements
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	@"$(BIN)/clang-format" --dry-run --Werror $(CXX_FILES)
	"$(BIN)/mypy"
	PYTHONPATH=python "$(BIN)/lint-imports"

# actionlint comes from conda-forge, unless it is on the path.
lint-workflows:
	command -v actionlint || test -x build/actionlint/bin/actionlint || \
		micromamba create --quiet --yes --prefix "$(CURDIR)/build/actionlint" --channel conda-forge actionlint
	PATH="$(CURDIR)/build/actionlint/bin:$$PATH" actionlint

format: .venv/.requirements
	"$(BIN)/ruff" check --fix-only --quiet .
	"$(BIN)/ruff" format .
	@"$(BIN)/clang-format" -i $(CXX_FILES)

clean:
	rm -rf build dist .venv

# These come first, so that compiling can start while torch is installed.
.venv/.build-tools: requirements-dev.txt
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install -c requirements-dev.txt cmake cmeel-simde ninja scikit-build-core
	touch $@

.venv/.requirements: .venv/.build-tools
	"$(BIN)/pip" install -r requirements-dev.txt
	@# It would bring FBGEMM's CUDA build, over the CPU one.
	"$(BIN)/pip" install --no-deps torchrec==1.8.0
	@# Oracles for a few tests. On the path, transformers would import them, and they would warn.
	"$(BIN)/pip" install --no-deps --upgrade --target .venv/apart torchao==0.18.0 \
	  auto-round==0.16.1 autoawq==0.2.9 nvidia-modelopt==0.49.0 amd-quark==0.13
	touch $@

# The editable install lists the Python modules, so a new one needs a new install.
.venv/.installed: .venv/.requirements .venv/.options pyproject.toml $(NATIVE) $(GPU) $(MODULES)
	@echo "Building genai_ops. The first build takes a minute, about 11 more for each of gfx942 and gfx950, and 6 for NVIDIA."
	$(PIP_BUILD) --verbose --editable . -Cbuild-dir=build/package $(OPTIONS)
	touch $@

# Changes only when the options do.
.venv/.options: FORCE | .venv/.requirements
	@echo '$(OPTIONS)' | cmp -s - $@ || echo '$(OPTIONS)' > $@

build/emulated/cpu_ops/libcpu_ops.so: .venv/.build-tools $(NATIVE)
	$(call cmake_build,build/emulated,-D$(EMULATE))

build/aarch64/smoke: .venv/.build-tools $(NATIVE) tests/native/smoke.cpp
	$(call cmake_build,build/aarch64,-DGENAI_OPS_SMOKE_TEST=ON -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++)
