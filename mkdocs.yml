# The manual's web site, which `make docs` builds with Zensical.
site_name: hotrow
site_dir: build/site
use_directory_urls: false # so that the links work without a server too

theme:
  font: false # or each reader's browser would fetch fonts from Google
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

nav:
  - index.md
  - Get started: [quickstart.md, examples.md]
  - Train: [pytorch.md, trainers.md, migration.md, embeddings.md, columns.md, checkpoints.md, lifetimes.md, retrieval.md]
  - Serve: [publishing.md, serving.md, server.md]
  - Scale and operate: [cache.md, threads.md, gpu.md, distributed.md, recovery.md]
  - Operators: [dense.md, jagged.md, attention.md]
  - Reference: [api.md, benchmarks.md, glossary.md]
  - For developers: [architecture.md, life-of-a-lookup.md, internals.md, gpu-internals.md, storage-format.md, publication-format.md, development.md]

# Only what GitHub has too, so that a page reads the same in both places.
markdown_extensions:
  - toc: { permalink: true }
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences: [{ name: mermaid, class: mermaid }]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [python]
          options:
            allow_inspection: false # read the source and the stubs, and import nothing
            members: false # docs/api.md names each method, under its topic
            heading_level: 3
            show_root_heading: true
            separate_signature: true
            line_length: 80
            merge_init_into_class: true
            docstring_section_style: list
            show_bases: false
            show_source: false
