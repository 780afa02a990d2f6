- insert:
    - id: ptc-runtime
      name: ptc-runtime-node
    - id: subagent-codex
      name: subagent-codex
      disabled: true
    - id: tool-subagent-codex
      name: tool-subagent
      disabled: true
      config:
        provider: codex
        toolName: subagent_codex
    - id: subagent-claude-code
      name: subagent-claude-code
      disabled: true
    - id: tool-subagent-claude-code
      name: tool-subagent
      disabled: true
      config:
        provider: claude-code
        toolName: subagent_claude_code
    - id: telemetry
      name: telemetry-otlp
      disabled: true
