site_name: tensorshare
strict: true
theme: {name: readthedocs, highlightjs: false, navigation_depth: 3}
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [scripts/docstring_examples.py]
            docstring_options: {warnings: false}
            inherited_members: true
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_root_full_path: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - alternatives.md
  - Recipes: [sweeps.md, results.md, same-results.md, queue.md, shared-machines.md, slurm.md, tuning.md, mps.md, suspending.md, serving.md,
      distributed.md, gradients.md, predicting.md, simulating.md, packing.md]
  - How it works: [how-it-works.md, methods.md, glossary.md, benchmarks.md]
  - Reference: [api.md, using.md, commands.md, panels.md, files.md]
  - developing.md
