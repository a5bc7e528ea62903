# make test-python          the PyTorch binding on the CPU, with its ranks on gloo
# make test-python-gpu      the same tests on CUDA and NCCL; PYTEST takes flags for either
# make test-python-newest   the same on the newest PyTorch, in a venv of its own
# make census               what `patch` does with every causal language model in transformers
# make bench-patch-time     how long `patch` takes on 2 layers and on 80
# make bench-feedforward    on a GPU: diffusers' FeedForward, patched and unpatched
# make bench-host-time      the host's time for a short call, patched and unpatched
# make wheel                into dist/

torch_needs = python:torch=torch==2.11.0 python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers
python_needs = $(torch_needs) builds:c++=g++ python:peft=peft python:accelerate=accelerate \
  python:bitsandbytes=bitsandbytes python:deepspeed=deepspeed==0.19.6 python:diffusers=diffusers \
  python:pytest=pytest python:xdist=pytest-xdist
NEEDS_test-python = $(python_needs) command:git=git \
  command:python3-config=python3-dev file:/usr/share/i18n/locales/tr_TR=locales \
  python:scipy_openblas32=scipy-openblas32 python:hatchling=hatchling python:trl=trl \
  python:liger_kernel=liger-kernel==0.8.7 \
  python:nvidia.cu13.nvvm=cuda-toolkit[nvcc,crt,nvvm,cccl]==13.0.2
NEEDS_test-python-gpu = $(python_needs)
NEEDS_test += $(NEEDS_test-python)
NEEDS_test-gpu += $(NEEDS_test-python-gpu)
NEEDS_census = $(torch_needs)
NEEDS_bench-patch-time = $(torch_needs)
NEEDS_bench-feedforward = $(torch_needs) builds:c++=g++ python:diffusers=diffusers
NEEDS_bench-host-time = $(torch_needs) builds:c++=g++ python:peft=peft
NEEDS_wheel = python:pip=pip

.PHONY: test-python test-python-gpu test-python-newest wheel
.PHONY: census bench-patch-time bench-feedforward bench-host-time
test: test-python
test-gpu: test-python-gpu

# The tests that share a launch of ranks are a group, and stay on one worker.
pytest = -m pytest -q --dist loadgroup --tb=short

test-python:
	$(PYTHON) $(pytest) -n 2 $(PYTEST)

test-python-gpu:
	$(PYTHON) $(pytest) -n 6 --device=cuda $(PYTEST)

# The nvcc wheels are left out, since their version goes with the older PyTorch's CUDA.
NEWEST_TORCH = torch==2.16.0
NEWEST_VENV ?= $(CURDIR)/.tools/venv-newest
newest_needs = python:torch=$(NEWEST_TORCH) \
  $(filter-out python:torch=% python:nvidia.%,$(NEEDS_test-python))
NEEDS_test-python-newest = python:pip=pip

test-python-newest:
	test -x "$(NEWEST_VENV)/bin/pip" || $(PYTHON) -m venv "$(NEWEST_VENV)"
	PYTHON="$(NEWEST_VENV)/bin/python" scripts/setup $(foreach need,$(newest_needs),'$(need)')
	"$(NEWEST_VENV)/bin/python" $(pytest) -n 2 $(PYTEST)

census:
	@$(PYTHON) -m bench.census $(BENCH_FLAGS)

bench-patch-time:
	@$(PYTHON) -m bench.patch_time

bench-feedforward:
	@$(PYTHON) -m bench.feedforward $(BENCH_FLAGS)

bench-host-time:
	@$(PYTHON) -m bench.host_time

wheel:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
