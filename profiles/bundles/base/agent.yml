- insert:
    - id: agent
      name: agent
    - id: agent-default-model
      name: agent-default-model
      config:
        provider: deepseek-official
        model: deepseek-flash
    - id: tools
      name: tools
    - id: system-prompt
      name: system-prompt
      config:
        personaPrefix: You are a coding agent, and the model behind you is {{model}}.
    - id: structured-output
      name: structured-output
    - id: agent-loop
      name: agent-loop
