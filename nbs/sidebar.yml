# A page gets the first sidebar that lists it. Quarto renders one anew for each page, so each folder has a short one.
website:
  sidebar:
    - {id: records, style: floating, contents: [auto: records]}
    - {id: data, style: floating, contents: [auto: data]}
    - {id: models, style: floating, contents: [auto: models]}
    - {id: sampling, style: floating, contents: [auto: sampling]}
    - {id: judging, style: floating, contents: [auto: judging]}
    - {id: objectives, style: floating, contents: [auto: objectives]}
    - {id: averaging, style: floating, contents: [auto: averaging]}
    - {id: evaluation, style: floating, contents: [auto: evaluation]}
    - {id: hooks, style: floating, contents: [auto: hooks]}
    - {id: history, style: floating, contents: [auto: history]}
    - {id: training, style: floating, contents: [auto: training]}
    - {id: storage, style: floating, contents: [auto: storage]}
    - {id: debugging, style: floating, contents: [auto: debugging]}
    - {id: session, style: floating, contents: [auto: session]}
    - {id: callbacks, style: floating, contents: [auto: callbacks]}
    - {id: plots, style: floating, contents: [auto: plots]}
    - {id: widgets, style: floating, contents: [auto: widgets]}
    - {id: experiments, style: floating, contents: [auto: experiments]}
    - id: manual
      style: floating
      collapse-level: 2
      contents:
        - {text: Overview, href: index.ipynb}
        - section: Tutorials
          contents: tutorials/*.ipynb
        - section: How to
          contents:
            - howto/resume.qmd
            - howto/csv.qmd
            - howto/out_of_memory.qmd
            - howto/beta.qmd
            - howto/lora.qmd
            - howto/export.qmd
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
            - records/index.ipynb
            - data/index.ipynb
            - models/index.ipynb
            - sampling/index.ipynb
            - judging/index.ipynb
            - losses.ipynb
            - objectives/index.ipynb
            - averaging/index.ipynb
            - evaluation/index.ipynb
            - hooks/index.ipynb
            - history/index.ipynb
            - training/index.ipynb
            - storage/index.ipynb
            - debugging/index.ipynb
            - session/index.ipynb
            - callbacks/index.ipynb
            - plots/index.ipynb
            - widgets/index.ipynb
            - recipes/index.ipynb
            - experiments/index.ipynb
            - cli.ipynb
            - package.ipynb
