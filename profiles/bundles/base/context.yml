- insert:
    - id: commands
      name: commands
    - id: command-model
      name: command-model
    - id: plan-mode
      name: plan-mode
    - id: tool-todo
      name: tool-todo
    - id: token-meter
      name: token-meter
    - id: tool-result-pruner
      name: compaction-tool-result-pruner
    - id: compaction-basic
      name: compaction-basic
    - id: command-compact
      name: command-compact
    - id: repeat-tool-reminder
      name: repeat-tool-reminder
    - id: reply-repair
      name: reply-repair
    - id: conduct
      name: conduct
    - id: environment
      name: environment
    - id: step-limit
      name: step-limit
