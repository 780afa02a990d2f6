- insert:
    - id: subagent
      name: subagent
    - id: subagent-spawn-in-process
      name: subagent-spawn-in-process
      config:
        providerName: spawn
    - id: subagent-fork-in-process
      name: subagent-fork-in-process
      config:
        providerName: fork
    - id: tool-subagent-control
      name: tool-subagent-control
    - id: tool-subagent-list-agents
      name: tool-subagent-control/list-agents
    - id: tool-subagent
      name: tool-subagent
      config:
        provider: spawn
        toolName: subagent
    - id: tool-subagent-fork
      name: tool-subagent
      config:
        provider: fork
        toolName: subagent_fork
    - id: budget
      name: budget
    - id: goal
      name: goal
    - id: goal-round-driver
      name: goal-round-driver
    - id: command-goal
      name: command-goal
    - id: tool-goal
      name: tool-goal
    - id: tool-ralph
      name: tool-ralph
