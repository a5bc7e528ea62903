# make test-python          the PyTorch binding on the CPU, with its ranks on gloo
# make test-python-gpu      the same tests on CUDA and NCCL; PYTEST takes flags for either
# make test-python-newest   the same on the newest PyTorch, in a venv of its own
# make bench-host-time      the host's time for a short call, patched and unpatched
# make wheel                into dist/

python_needs = python:torch=torch==2.11.0 python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers python:peft=peft python:accelerate=accelerate \
  python:bitsandbytes=bitsandbytes \
  python:deepspeed=deepspeed==0.19.6 python:pytest=pytest
NEEDS_test-python = $(python_needs) builds:c++=g++ command:git=git \
  command:python3-config=python3-dev file:/usr/share/i18n/locales/tr_TR=locales \
  python:scipy_openblas32=scipy-openblas32 python:hatchling=hatchling \
  python:nvidia.cu13.nvvm=cuda-toolkit[nvcc,crt,nvvm,cccl]==13.0.2
NEEDS_test-python-gpu = $(python_needs) builds:c++=g++ python:xdist=pytest-xdist
NEEDS_test += $(NEEDS_test-python)
NEEDS_test-gpu += $(NEEDS_test-python-gpu)
NEEDS_bench-host-time = $(python_needs) python:scipy_openblas32=scipy-openblas32
NEEDS_wheel = python:pip=pip

.PHONY: test-python test-python-gpu test-python-newest bench-host-time wheel
test: test-python
test-gpu: test-python-gpu

test-python:
	$(PYTHON) -m pytest -q $(PYTEST)

test-python-gpu:
	$(PYTHON) -m pytest -q tests/python --device=cuda -n 6 --dist loadgroup --tb=short $(PYTEST)

# The nvcc wheels are left out, since their version goes with the older PyTorch's CUDA.
NEWEST_TORCH = torch==2.16.0
NEWEST_VENV ?= $(CURDIR)/.tools/venv-newest
newest_needs = python:torch=$(NEWEST_TORCH) \
  $(filter-out python:torch=% python:nvidia.%,$(NEEDS_test-python))
NEEDS_test-python-newest = python:pip=pip

test-python-newest:
	test -x "$(NEWEST_VENV)/bin/pip" || $(PYTHON) -m venv "$(NEWEST_VENV)"
	PYTHON="$(NEWEST_VENV)/bin/python" scripts/setup $(foreach need,$(newest_needs),'$(need)')
	"$(NEWEST_VENV)/bin/python" -m pytest -q $(PYTEST)

bench-host-time:
	@$(PYTHON) -m bench.host_time

wheel:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
