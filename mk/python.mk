# make test-python       the PyTorch binding on the CPU, with its ranks on gloo
# make test-python-gpu   the same tests on CUDA and NCCL; PYTEST takes flags for either
# make wheel             into dist/

python_needs = python:torch=torch==2.11.0 python:numpy=numpy python:lupa=lupa \
  python:transformers=transformers python:peft=peft python:accelerate=accelerate \
  python:deepspeed=deepspeed==0.19.6 python:pytest=pytest
NEEDS_test-python = $(python_needs) builds:c++=g++ command:git=git \
  command:python3-config=python3-dev file:/usr/share/i18n/locales/tr_TR=locales \
  python:scipy_openblas32=scipy-openblas32 python:hatchling=hatchling \
  python:nvidia.cu13.nvvm=cuda-toolkit[nvcc,crt,nvvm,cccl]==13.0.2
NEEDS_test-python-gpu = $(python_needs) builds:c++=g++ python:xdist=pytest-xdist
NEEDS_test += $(NEEDS_test-python)
NEEDS_test-gpu += $(NEEDS_test-python-gpu)
NEEDS_wheel = python:pip=pip

.PHONY: test-python test-python-gpu wheel
test: test-python
test-gpu: test-python-gpu

test-python:
	$(PYTHON) -m pytest -q $(PYTEST)

test-python-gpu:
	$(PYTHON) -m pytest -q tests/python --device=cuda -n 6 --dist loadgroup --tb=short $(PYTEST)

wheel:
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir dist .
