PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPP := $(wildcard $(addprefix rbln_cli/targets/cpu/native/,*.cpp *.h */*.h))
MAKEFLAGS += --no-print-directory
export CMAKE_BUILD_PARALLEL_LEVEL ?= 2

COMMA := ,
NPU_VENV := $(VENV)-npu

.PHONY: test test-faults test-slow test-isolated test-npu test-avx512 test-avxvnni test-threads test-neon test-cuda test-install test-quantized test-released
.PHONY: install demo lint format docs fuzz bench-peers bench-accuracy bench-cores
.PHONY: bench-encoders bench-diffusion bench-serve bench-tools bench-scale bench-cuda true-shapes

install: $(VENV)/.built $(VENV)/.installed

PIP_INSTALL = PATH="$(abspath $(BIN)):$$PATH" $(BIN)/pip install -q --no-build-isolation -Cbuild-dir=build/native

# The package alone, which is all that the demo needs.
$(VENV)/.built: pyproject.toml CMakeLists.txt $(CPP) | $(VENV)/.tools
	$(PIP_INSTALL) -e .
	touch $@

$(VENV)/.tools:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q scikit-build-core nanobind cmake ninja
	touch $@

# Its extras, and the tools of the tests.
$(VENV)/.installed: pyproject.toml | $(VENV)/.built
	$(PIP_INSTALL) -e '.[dev,serve,schema,pdf,gguf,diffusers,ray]'
	touch $@

# Chelsea the cat, by Stefan van der Walt (CC0), from scikit-image's data.
cat.jpg: | $(VENV)/.built
	$(BIN)/pip install -q --no-deps --upgrade --target build/photo scikit-image
	$(BIN)/python -c "import PIL.Image; PIL.Image.open('build/photo/skimage/data/chelsea.png').convert('RGB').save('$@', quality=95)"
	rm -r build/photo

demo: $(VENV)/.built cat.jpg
	$(BIN)/rbln compile smolvlm.yaml
	$(BIN)/rbln run --image cat.jpg $(if $(MAKE_TERMOUT),,</dev/null)

test: install
	$(BIN)/pytest -q -n 2 -m "not real and not slow"

# Some of these download small checkpoints.
test-slow: install
	$(BIN)/pytest -q -n 2 -m "real or slow"

# Ray probes outside addresses, so its tests get a network that has loopback only. Others mount small
# disks there. Needs iproute2.
test-isolated: install
	unshare --map-root-user --net --mount sh -c 'ip link set lo up && $(BIN)/pytest -q -m isolated'

# optimum-rbln pins other versions of transformers and tokenizers. This environment has those, and
# borrows the rest. Over a stand-in for the NPU, it needs none of the vendor's other dependencies.
$(NPU_VENV)/.installed: $(VENV)/.installed
	$(PYTHON) -m venv $(NPU_VENV)
	$(NPU_VENV)/bin/pip install -q --no-deps optimum-rbln==0.12.0
	echo "import site; site.addsitedir('$$(echo $(abspath $(VENV))/lib/python*/site-packages)')" \
		>$$(echo $(NPU_VENV)/lib/python*/site-packages)/borrowed.pth
	$(NPU_VENV)/bin/pip install -q --no-warn-conflicts transformers==5.15.1 tokenizers==0.22.1 diffusers==0.38.0 accelerate cloudpickle
	touch $@

# The real optimum-rbln over that stand-in, and our prompts on its version of that.
test-npu: install $(NPU_VENV)/.installed
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 $(NPU_VENV)/bin/python -m pytest -q -p xdist -n 2 tests/targets/npu tests/prompt

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

docs: install
	$(BIN)/python -m tests.reference_pages

# Builds the extension again in build/$(1), with the CMake options $(2).
define build_variant
	$(BIN)/cmake -S . -B build/$(1) --log-level=WARNING $(2) \
		-DPython_EXECUTABLE=$(abspath $(BIN))/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	$(BIN)/cmake --build build/$(1)
endef
with_variant = RBLN_TEST_EXTENSION=$$(echo $(abspath build/$(1))/_native*.so)
preload = LD_PRELOAD="$$($(CXX) -print-file-name=$(1).so) $$($(CXX) -print-file-name=libstdc++.so)"

# The AVX-512 kernels on a machine that lacks them. Needs SIMDe (Debian: libsimde-dev).
test-avx512: install
	$(call build_variant,avx512,-DCMAKE_BUILD_TYPE=Release -DRBLN_EMULATE_AVX512=ON)
	$(call with_variant,avx512) $(BIN)/pytest -q -n 2 tests/targets/cpu

# The AVX-VNNI kernels on a machine that has only AVX-512's encoding of the same instructions.
test-avxvnni: install
	$(call build_variant,avxvnni,-DCMAKE_BUILD_TYPE=Release -DRBLN_EVEX_VNNI=ON)
	$(call with_variant,avxvnni) $(BIN)/pytest -q -n 2 tests/targets/cpu tests/formats -k avxvnni

# `make test-slow` fuzzes a little. This goes on for long, under AddressSanitizer and UBSan.
ROUNDS ?= 200
fuzz: install
	$(call build_variant,address,-DCMAKE_BUILD_TYPE=Sanitized '-DRBLN_SANITIZE=address$(COMMA)undefined')
	$(call with_variant,address) $(call preload,libasan) RBLN_FUZZ_ROUNDS=$(ROUNDS) RUST_BACKTRACE=0 \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		$(BIN)/pytest -q -n 2 --capture=sys tests/fuzz/test_artifacts.py tests/targets/cpu
	RBLN_FUZZ_ROUNDS=$(ROUNDS) $(BIN)/pytest -q -n 2 tests/fuzz/test_inputs.py tests/fuzz/test_combinations.py

# Builds release 0.1.0 from this repository's history. Its environment borrows our dependencies.
FIRST_RELEASE := build/release-0.1.0
$(FIRST_RELEASE)/.built: | install
	$(PYTHON) -m venv $(FIRST_RELEASE)
	$(FIRST_RELEASE)/bin/pip install -q --no-deps git+file://$(CURDIR)@20af95f
	echo $(abspath $(VENV))/lib/python*/site-packages >$$(echo $(FIRST_RELEASE)/lib/python*/site-packages)/borrowed.pth
	touch $@

test-released: $(FIRST_RELEASE)/.built
	RBLN_TEST_RELEASE=$(abspath $(FIRST_RELEASE))/bin/python $(BIN)/pytest -q -n 2 tests/formats

# SmolLM2 through llama-quantize and compressed-tensors. The first run builds llama.cpp.
test-quantized: install
	PATH="$(abspath $(BIN)):$$PATH" RBLN_TEST_QUANTIZED=1 $(BIN)/pytest -q tests/quantized

# Fails a compile at each of its calls to the file system. `make test-slow` takes every seventh.
test-faults: install
	RBLN_FAULT_STRIDE=1 $(BIN)/pytest -q -n 2 tests/compiler/test_faults.py

# The thread pool and the kernels under ThreadSanitizer, which needs fixed addresses, and would take
# other libraries' threads for races. The fork test's own process loads the ordinary build, whose
# atomics the sanitizer cannot see.
test-threads: install
	$(call build_variant,thread,-DCMAKE_BUILD_TYPE=Sanitized -DRBLN_SANITIZE=thread)
	$(call with_variant,thread) TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
		TOKENIZERS_PARALLELISM=false \
		setarch -R env $(call preload,libtsan) $(BIN)/python -m pytest -q --capture=sys tests/targets/cpu \
		tests/engine/test_same_answer.py tests/engine/test_every_kind_of_cache.py \
		-k "not thousand and not interrupt and not fork"

# The NEON kernels under qemu-user. On Debian 12, needs qemu-user and g++-aarch64-linux-gnu.
test-neon: install
	bash tests/targets/cpu/under_qemu.sh $(abspath $(VENV))

# Against llama.cpp, OpenVINO and transformers. These three write their tables into the manual.
# The first run also builds and converts for half an hour, and needs 65 GB of disk.
bench-peers: install cat.jpg
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.peers

# What each format costs in accuracy, beside llama.cpp's.
bench-accuracy: install
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.accuracy

# Scaling over this machine's cores, and over 16 and 64 in a simulation.
bench-cores: install cat.jpg
	$(BIN)/python -m benchmarks.cores

# Against ONNX Runtime and transformers, for the tasks other than chat.
bench-encoders: install cat.jpg
	$(BIN)/pip install -q onnx onnxruntime
	$(BIN)/python -m benchmarks.encoders

# A step of Stable Diffusion 1.5, against diffusers.
bench-diffusion: install
	$(BIN)/python -m benchmarks.diffusion

# A steady client beside hostile requests; then against llama-server, and under a long mixed load.
bench-serve: install
	$(BIN)/python -m benchmarks.isolation
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m benchmarks.serving

# What offering tools costs a reply.
bench-tools: install
	$(BIN)/python -m benchmarks.tools

# Ten times the usual sizes, and how soon Ctrl-C is obeyed.
bench-scale: install cat.jpg
	$(BIN)/python -m benchmarks.scale

# These two need a GPU, and a torch that is built for it.
test-cuda: install
	$(BIN)/pytest -q -n 4 -m cuda

bench-cuda: install
	$(BIN)/python -m benchmarks.gpu

# Installs from a wheel and from the git URL, outside the checkout, and runs the demo with each.
test-install: install cat.jpg
	bash tests/install.sh $(abspath $(VENV))

# Compiles and runs each family's true shape with random weights. Needs 35 GB of disk.
true-shapes: install cat.jpg
	$(BIN)/python -m benchmarks.true_shapes
