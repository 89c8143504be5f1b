site_name: scorequant-jax
strict: true
theme:
  name: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [toc: {permalink: true}]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_root_full_path: false
            heading_level: 3
            show_source: false
            show_bases: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: true
            # The last pattern hides members that only solvers use.
            filters: ["!^_", "^__(call|add)__$", "!^status_record$"]
nav:
  - Start: index.md
  - study.md
  - coming-from-scorequant.md
  - Usage:
      - guide.md
      - tables.md
      - rules.md
      - results.md
      - rule-files.md
      - certificates.md
      - inference.md
      - analysis.md
      - jax.md
      - scale.md
      - selection.md
      - clustering.md
      - command-line.md
  - Reference:
      - glossary.md
      - api.md
      - mathematics.md
      - performance.md
      - architecture.md
      - extending.md
