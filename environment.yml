# In a clone: conda env create -f environment.yml && conda activate tensor-workbench
# The libraries come from pip, because conda-forge's onnx and onnxruntime are older than pyproject.toml requires.
name: tensor-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14
  - pip
  - pip:
      # On a machine with an NVIDIA driver, write .[cuda12-ctk] or .[cuda13-ctk] in place of the dot.
      - -e .
