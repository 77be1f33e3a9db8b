# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint types docs torch-versions firefox

demo: .venv/models
	$(BIN)/shapetrace torchvision.models:resnet50 --input "batch 3 h=224 w=224"

test: .venv/dev
	$(BIN)/pytest -n 2 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# The tools must see the three source folders as the one package that they are installed as.
types: .venv/dev
	rm -rf build/source && mkdir -p build/source
	cp -r tracer build/source/shapetrace && cp -r patches kernels build/source/shapetrace
	MYPYPATH=build/source $(BIN)/mypy -p shapetrace
	PYTHONPATH=build/source $(BIN)/lint-imports --no-cache

# The manual, as a site in build/site. A dead link or anchor fails the build.
docs: .venv/dev
	rm -rf build/manual build/package && mkdir -p build/manual build/package
	ln -s $(addprefix ../../,README.md CHANGELOG.md CONTRIBUTING.md docs examples tracer) build/manual
	ln -s ../../tracer build/package/shapetrace
	$(BIN)/python -m mkdocs build

# The viewer's tests in the Firefox on PATH. A later Playwright sends commands that Firefox's ESR does not know yet.
firefox: .venv/dev
	test -d build/playwright || $(BIN)/python -m pip install --quiet --target build/playwright "playwright==1.63.*"
	CI=true VIEWER_BROWSER=firefox PYTHONPATH=build/playwright $(BIN)/pytest tests/viewer

torch-versions:
	$(PYTHON) tests/sweeps/torch_versions.py

.venv/models .venv/dev: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time, torch alone is a download of some GB, and takes minutes."
	$(BIN)/python -m pip install --editable ".[$(@F)]"
	touch $@
