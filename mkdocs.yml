site_name: aebgpu
site_dir: build/site
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  anchors: warn

nav:
  - index.md
  - Tables: [estimators.md, columns.md, method.md, decisions.md, large-data.md, cli.md, serving.md]
  - Networks: [layers.md, prior.md]
  - Benchmarks: [benchmarks.md, accuracy.md, speed.md]
  - Reference: [api.md, gpu.md, datasets.md, model-file.md, architecture.md]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options:  # the layers inherit their constructors from torch
              warn_missing_types: false
              warn_unknown_params: false
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_root_heading: true
            show_source: false
