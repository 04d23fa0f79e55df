# Each target does its own set-up. It needs Python 3.10 or later, and a C++20 compiler.

PYTHON ?= python3
VENV := $(CURDIR)/.venv
CALLERS_PATH := $(PATH)
export PATH := $(VENV)/bin:$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL ?= $(shell getconf _NPROCESSORS_ONLN)

CPP_FILES := $(shell find csrc tests examples -name '*.cpp' -o -name '*.h')
INSTALL := $(VENV)/bin/uv pip install --python $(VENV)/bin/python
TORCHRUN := OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo $(VENV)/bin/torchrun --rdzv-backend=c10d \
	--rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1
GPU_CHECK_OPTIONS = $(if $(DEVICE),--device $(DEVICE)) $(if $(PARTS),--parts $(PARTS)) $(OPTIONS)
# Older sanitizers cannot cope with the addresses that newer kernels choose.
UNRANDOMISED := $(shell setarch -R true 2>/dev/null && echo setarch -R)

.PHONY: setup cpp demo docs test test-core sanitize test-python test-device gpu-check lint format bench bench-memory bench-mpi bench-scale bench-trainer bench-lora sweeps test-oldest opinfo kills draws models clean

setup: .venv/built

.venv/tools: requirements-dev.txt requirements-float8.txt
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	test -x $(VENV)/bin/uv || $(VENV)/bin/python -m pip install --quiet uv
	$(INSTALL) --compile-bytecode --requirements requirements-dev.txt
	$(INSTALL) --compile-bytecode --no-deps --target $(VENV)/optional --requirements requirements-float8.txt
	touch $@

.venv/built: .venv/tools pyproject.toml CMakeLists.txt $(wildcard cmake/*) \
		$(filter-out csrc/shardwright/api/%,$(filter csrc/%,$(CPP_FILES)))
	$(VENV)/bin/python -m pip install --no-build-isolation --no-deps --editable . \
		--config-settings build-dir=build/runtime
	touch $@

# The C++ package, in build/prefix. It shares the objects that `setup` has compiled.
cpp: setup
	$(VENV)/bin/cmake build/runtime -DSHARDWRIGHT_CPP=ON
	$(VENV)/bin/cmake --build build/runtime --target shardwright
	$(VENV)/bin/cmake --install build/runtime --component cpp --prefix build/prefix

demo: setup
	$(VENV)/bin/shardwright train --nproc 2 --parallel tp=2 --device cpu --steps 60 --out build/demo --overwrite

.venv/docs: .venv/tools requirements-docs.txt
	$(INSTALL) --requirements requirements-docs.txt
	touch $@

# The reference comes from the package's own docstrings, so the package must be built.
docs: setup .venv/docs
	NO_MKDOCS_2_WARNING=1 $(VENV)/bin/mkdocs build

test: lint docs test-core test-python test-device

build/core/build.ninja: .venv/tools
	$(VENV)/bin/cmake -S . -B build/core -G Ninja -DSHARDWRIGHT_CPP=OFF -DSHARDWRIGHT_TESTS=ON \
		-DSHARDWRIGHT_WERROR=ON -DCMAKE_CXX_FLAGS="-O1 -D_GLIBCXX_ASSERTIONS"

test-core: build/core/build.ninja
	$(VENV)/bin/cmake --build build/core
	build/core/core_tests --gtest_brief=1
	$(UNRANDOMISED) build/core/thread_tests --gtest_brief=1 --gtest_filter='SharedMemory.*'

sanitize: .venv/tools
	$(VENV)/bin/cmake -S . -B build/sanitize -G Ninja -DSHARDWRIGHT_CPP=OFF -DSHARDWRIGHT_TESTS=ON \
		-DCMAKE_CXX_FLAGS="-O1 -D_GLIBCXX_ASSERTIONS -fsanitize=address,undefined -fno-sanitize-recover=all"
	$(VENV)/bin/cmake --build build/sanitize --target core_tests
	$(UNRANDOMISED) build/sanitize/core_tests --gtest_brief=1

test-python: cpp
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/pytest -q --numprocesses 2 --dist loadfile

sweeps: cpp
	CUDA_VISIBLE_DEVICES= $(VENV)/bin/pytest -q --numprocesses 2 --dist loadfile -m sweep --sweeps
	$(MAKE) test-device OPTIONS="-m sweep --sweeps"

# Hosting relies on private methods of Trainer. The newer Hub's pytest plug-in cannot load here.
test-oldest: setup
	$(INSTALL) --target build/oldest --no-deps transformers==5.17.0 "huggingface-hub<2"
	$(INSTALL) --target build/oldest httpx
	CUDA_VISIBLE_DEVICES= PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(CURDIR)/build/oldest \
		$(VENV)/bin/pytest -q tests/python/hosting $(OPTIONS)

build/device/build.ninja: .venv/tools
	$(VENV)/bin/cmake -S tests/device -B build/device -G Ninja -DPython_EXECUTABLE=$(VENV)/bin/python

test-device: setup build/device/build.ninja
	$(VENV)/bin/cmake --build build/device
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(CURDIR)/build/device $(VENV)/bin/pytest -q tests/python/device \
		--numprocesses 2 --dist loadfile $(OPTIONS)
	$(MAKE) gpu-check DEVICE=sim PARTS="build tests train bench rehearse" OPTIONS="--tests test_random_numbers_are"

# On a GPU it uses the Python and the torch at hand, and installs nothing. DEVICE=sim or DEVICE=cpu
# rehearses it in .venv.
ifeq ($(filter sim cpu,$(DEVICE)),)
gpu-check: export PATH := $(CALLERS_PATH)
gpu-check:
	$(PYTHON) tools/gpu_check.py $(GPU_CHECK_OPTIONS)
else
gpu-check: setup
	$(VENV)/bin/python tools/gpu_check.py --build build/runtime $(GPU_CHECK_OPTIONS)
endif

lint: cpp .venv/docs build/core/build.ninja build/device/build.ninja
	@$(VENV)/bin/clang-format --dry-run --Werror $(CPP_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	$(VENV)/bin/python tools/clang_tidy.py build/runtime build/core build/device

format: .venv/tools
	@$(VENV)/bin/clang-format -i $(CPP_FILES)
	$(VENV)/bin/ruff format .

bench: setup
	$(TORCHRUN) --nproc-per-node $(or $(RANKS),2) benchmarks/run.py $(if $(ONLY),--only $(ONLY)) \
		$(if $(DATA),--data $(DATA)) $(if $(CHART),--chart $(CHART)) $(OPTIONS)

# It needs Open MPI's mpirun and library.
bench-mpi: setup
	$(INSTALL) --target build/mpi mpi4py
	PYTHONPATH=$(CURDIR)/build/mpi mpirun -n $(or $(RANKS),2) --bind-to none \
		$(VENV)/bin/python benchmarks/beside_mpi.py

bench-memory: setup
	$(VENV)/bin/python benchmarks/memory.py
	$(TORCHRUN) --nproc-per-node 4 benchmarks/spreading.py

bench-scale: setup
	$(VENV)/bin/python benchmarks/scale.py

bench-trainer: setup
	$(VENV)/bin/python benchmarks/trainer_scripts.py $(OPTIONS)

bench-lora: setup
	$(VENV)/bin/python benchmarks/fine_tuning.py $(OPTIONS)

# RANKS=4 uses a 2x2 mesh. Some samples come out of sets, whose order every rank must share.
opinfo: setup
	PYTHONHASHSEED=0 $(TORCHRUN) --nproc-per-node $(or $(RANKS),2) tests/python/opinfo.py $(OPTIONS)

kills: setup
	$(VENV)/bin/python tests/python/kills.py

draws: setup
	$(VENV)/bin/python tests/python/draws.py $(OPTIONS)
	$(VENV)/bin/python tests/python/priced_draws.py $(OPTIONS)

models: setup
	$(VENV)/bin/python tests/python/architectures.py $(OPTIONS)

clean:
	rm -rf build .venv/built
