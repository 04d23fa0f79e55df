# The manual as a site. `make docs` builds it into build/site.
site_name: Shardwright
site_description: Train an unmodified PyTorch or Hugging Face model on many devices
site_dir: build/site
hooks: [tools/manual_site.py]

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

# Links work from the file system too. Only the search needs a server.
use_directory_urls: false
plugins:
  - search:
      separator: '[\s\-.,:=()/`"]+'

theme:
  name: material
  font: false
  icon:
    logo: material/view-grid
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - navigation.tabs
    - search.highlight
    - toc.follow
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: { icon: material/weather-night, name: Switch to dark }
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: { icon: material/weather-sunny, name: Switch to light }
extra_css: [site.css]
extra_javascript: [site.js]

markdown_extensions:
  - tables
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      # The anchors that GitHub gives, so that a link works in both places.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

nav:
  - Start:
      - Overview: index.md
      - install.md
      - changes.md
  - Tutorial: tutorial.md
  - Guides:
      - Get a job running:
          - guides/trainer.md
          - guides/lora.md
          - guides/training.md
          - guides/own-loop.md
          - guides/migrating.md
          - guides/resuming.md
          - guides/gpus.md
          - guides/slurm.md
      - Something is wrong:
          - guides/memory.md
          - guides/speed.md
          - guides/hangs.md
          - guides/correctness.md
      - My model or my data:
          - guides/long-rows.md
          - guides/uneven-documents.md
          - guides/pipelines.md
          - guides/experts.md
          - guides/vision.md
          - guides/kernels.md
          - guides/losses.md
          - guides/second-models.md
      - Plan a job:
          - planner.md
          - clusters.md
  - Concepts: concepts.md
  - Reference:
      - Interfaces:
          - reference/commands.md
          - reference/python.md
          - reference/settings.md
          - reference/environment.md
          - cpp.md
      - Files:
          - reference/data-formats.md
          - reference/model-folders.md
          - checkpoint-format.md
      - Behaviour:
          - reference/splitting.md
          - reference/scripts.md
          - reference/balancing.md
          - reference/optimizations.md
          - reference/accelerators.md
      - Building blocks:
          - reference/tensors.md
          - reference/hand-written.md
          - operators.md
      - Results:
          - models.md
          - performance.md
  - Development:
      - architecture.md
      - contributing.md
