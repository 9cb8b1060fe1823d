# detectron2 installs from conda-forge only, so its tests run in an environment of their own.
DETECTRON2_ENV ?= $(CURDIR)/.detectron2
DETECTRON2_PYTHON = $(DETECTRON2_ENV)/bin/python

.PHONY: test-detectron2 test-detector-reference

test-detectron2: $(DETECTRON2_ENV)/.ready  ## The detectron2 back end; needs micromamba
	$(DETECTRON2_PYTHON) -m pytest -m detectron2 tests/extract/regions

test-detector-reference: $(DETECTRON2_ENV)/.ready  ## Every reference case on both back ends
	DETECTOR_CASES="few mid many" $(DETECTRON2_PYTHON) -m pytest -v -rP \
		tests/extract/regions/test_visual_genome_reference.py

$(DETECTRON2_ENV)/.ready: pyproject.toml
	$(DETECTRON2_PYTHON) -c "import detectron2" 2>/dev/null || \
		micromamba create --yes --quiet --prefix $(DETECTRON2_ENV) --channel conda-forge \
		"detectron2=0.6=cpu*" pip
	$(DETECTRON2_PYTHON) -m pip install --quiet --editable . pytest
	touch $@
