project:
  type: website

execute:
  enabled: false

filters: [readme_links.lua]

format:
  html:
    theme: default  # the other themes fetch their fonts
    css: styles.css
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
  navbar:
    search: true
    left:
      - {text: Tutorials, href: tutorials/01_one_step.ipynb}
      - {text: Options, href: reference/options.qmd}
      - {text: API, href: reference/api.qmd}
      - {text: Results, href: results.ipynb}
      - {text: Source, href: reference/architecture.qmd}

metadata-files: [nbdev.yml, sidebar.yml]
