PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
STUBS ?= .

.PHONY: demo test test-gpu test-lowest lint stubs

demo: $(VENV)/.installed
	$(BIN)/veilfed demo $(if $(KEEP),--keep)

test: $(VENV)/.installed-dev
	$(BIN)/pytest -q -n 2

test-gpu: $(VENV)/.installed-dev
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('PyTorch finds no GPU.')"
	$(BIN)/pytest -q tests/veilfed/models/test_devices.py

test-lowest:
	$(PYTHON) tools/set_up.py $(VENV)-lowest --dev --lowest
	$(VENV)-lowest/bin/pytest -q -n 2

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

stubs: $(VENV)/.installed-dev
	$(BIN)/python -m grpc_tools.protoc -Iproto --python_out=$(STUBS) --pyi_out=$(STUBS) proto/*/*.proto

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) tools/set_up.py $(VENV)
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt
	$(PYTHON) tools/set_up.py $(VENV) --dev
	touch $@ $(VENV)/.installed
