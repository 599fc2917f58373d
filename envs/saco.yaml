# For --sdm conda. The versions are those of requirements.txt.
channels: [conda-forge]
dependencies:
  - python=3.11
  - pip
  - pip:
      - filelock==4.7.0
      - matplotlib==3.11.2
      - nudenet==3.4.2
      - numpy==2.4.6
      - open_clip_torch==4.3.0
      - openai==3.77.0
      - pandas==3.1.2
      - pillow==13.0.0
      - psutil==7.2.2
      - pyarrow==27.0.0
      - pydantic==2.14.4
      - PyYAML==6.0.5
      - safetensors==0.8.0
      - scipy==1.17.1
      - seaborn==0.13.2
      - torch==2.14.1
      - torch_fidelity==0.4.0
      - torchvision==0.29.1
      - tqdm==4.70.2
      - transformers[serving]==5.27.1
      - num2words==0.5.14
