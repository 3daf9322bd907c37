website:
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - {text: Overview, href: index.ipynb}
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: Reference
        contents:
          - reference/api.qmd
          - reference/options.qmd
          - reference/losses.qmd
          - reference/metrics.qmd
          - reference/evidence.qmd
          - reference/data.qmd
          - reference/chats.qmd
          - reference/rewards.qmd
          - reference/model_judges.qmd
          - reference/dashboard.qmd
          - reference/habits.qmd
          - reference/debugging.qmd
          - reference/callbacks.qmd
          - reference/checkpoints.qmd
          - reference/restarts.qmd
          - reference/run_files.qmd
          - reference/replay.qmd
          - reference/lookahead.qmd
          - reference/vllm.qmd
          - reference/scaling.qmd
          - reference/performance.qmd
          - reference/limits.qmd
          - reference/trl.qmd
          - reference/architecture.qmd
      - results.ipynb
      - section: Source notebooks
        contents:
          - errors.ipynb
          - config.ipynb
          - auto: records
          - auto: data
          - auto: models
          - auto: sampling
          - auto: judging
          - losses.ipynb
          - auto: objectives
          - auto: averaging
          - auto: evaluation
          - auto: hooks
          - auto: history
          - auto: training
          - auto: storage
          - auto: debugging
          - auto: session
          - auto: callbacks
          - auto: plots
          - auto: widgets
          - recipes/index.ipynb
          - auto: experiments
          - cli.ipynb
          - package.ipynb
