PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
# Without libGL, OpenCV's usual build cannot load; the headless one does everything but open a window.
MEND_OPENCV := $(BIN)/python -c "import cv2" 2>/dev/null || { $(BIN)/pip uninstall --quiet --yes opencv-python \
	&& $(INSTALL) --force-reinstall --no-deps opencv-python-headless; }
export ORT_DISABLE_TELEMETRY ?= 1
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: demo test lint readme docs bundled gpu gpu-checks gpu-latency gpu-batches gpu-training

demo: .venv/installed  ## draw the lines of the sample image into output/
	$(BIN)/lineae predict lineae/assets/sample.jpg --output output

test: .venv/installed-dev  ## make test FLAGS="slow gpu" adds the long and the GPU tests
	$(BIN)/python -m compileall -q lineae
	$(BIN)/pytest --numprocesses 2 --dist loadgroup --flags "$(FLAGS)"

lint: .venv/installed-dev
	$(BIN)/ruff check nbs tests scripts
	$(BIN)/ruff format --check nbs tests scripts
	$(BIN)/ruff check --select F lineae
	$(BIN)/mypy lineae

readme: .venv/installed-dev
	$(BIN)/python scripts/build_docs.py readme

docs: .venv/installed-dev  ## the site, in _docs/; it needs Quarto, and its checks need Chromium
	$(BIN)/python scripts/build_docs.py site
	$(BIN)/python scripts/check_site.py _docs

gpu: gpu-checks gpu-latency gpu-batches gpu-training  ## the timings go to output/gpu/

gpu-checks: .venv/installed-dev
	$(INSTALL) --editable ".[tensorrt]"
	$(BIN)/pytest --numprocesses 4 --flags gpu -m gpu

DEVICE ?= cuda
TIME := $(BIN)/lineae benchmark --device $(DEVICE) --iterations 50 --repeats 1 --skip-memory
gpu-latency: .venv/installed
	$(TIME) default a f p n t s m l x xl 2xl 3xl --batch-sizes --json output/gpu/latency.json
	$(TIME) default n s x --backend torch-compile --batch-sizes --json output/gpu/compiled.json

gpu-batches: .venv/installed
	$(TIME) a n s xl --batch-sizes 32 --json output/gpu/batches.json

gpu-training: .venv/installed
	for variant in n s xl; do \
		$(BIN)/lineae study profile --device $(DEVICE) --variant $$variant --data synth:scenes:256 \
			--options pretrained=false --json output/gpu/training-$$variant.json || exit; \
	done

RUN ?= runs/bundled
bundled: .venv/installed  ## make bundled PHOTOS=DIR trains the bundled model further, part after part
	@test -n "$(PHOTOS)" || { echo "name the labelled photographs: make bundled PHOTOS=DIR"; exit 1; }
	until test -e "$(RUN)/run_complete.json"; do \
		$(BIN)/lineae train --config recipes/bundled.toml --output "$(RUN)" \
			--data "$(PHOTOS)" synth:figures:1800 synth:outdoors:200 synth:scenes:250 $(ARGS) || exit; \
	done

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	$(MEND_OPENCV)
	touch $@

.venv/installed-dev: .venv/installed
	$(INSTALL) --editable ".[dev,widgets,coco]"
	$(MEND_OPENCV)
	touch $@
