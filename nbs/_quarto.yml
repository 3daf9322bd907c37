project:
  type: website

execute:
  enabled: false

filters: [readme_links.lua]

format:
  html:
    theme: default  # the other themes fetch their fonts
    css: styles.css
    include-in-header:
      text: |
        <script src="/scripts/search.js" defer></script>
        <script src="/scripts/tables.js" defer></script>
    toc: true
    code-overflow: wrap
    html-math-method: mathml
    html-table-processing: none
    grid:
      body-width: 1050px
      sidebar-width: 230px
      margin-width: 170px

website:
  page-navigation: true
  search: {limit: 40}  # sections, of which the manual alone often fills the usual 20
  navbar:
    search: true
    left:
      - {text: Tutorials, href: tutorials/01_one_step.ipynb}
      - text: How to
        menu:
          - howto/resume.qmd
          - howto/csv.qmd
          - howto/out_of_memory.qmd
          - howto/beta.qmd
          - howto/lora.qmd
          - howto/export.qmd
      - {text: Options, href: reference/options.qmd}
      - {text: API, href: reference/api.qmd}
      - {text: Results, href: results.ipynb}
      - {text: Source, href: reference/architecture.qmd}

metadata-files: [nbdev.yml, sidebar.yml]
