# The SDK server with a shell and little else: full access, a one-line prompt and a plain log.
# It stands alone, without the base bundle, so that what the model sees changes only when this file does.
- insert:
    - id: sdk-jsonrpc-server
      name: sdk-jsonrpc-server
      config:
        maxTokensAsSuccess: false

    - id: session
      name: session
    - id: sessions
      name: session-persistence-jsonl
      config:
        compression: none
    - id: session-title
      name: session-title

    - id: llm
      name: llm
    - id: llm-deepseek
      name: llm-deepseek-api-key
      config:
        streamIdleTimeoutMs: 172800000
    - id: llm-pi-ai
      name: llm-pi-ai
    - id: llm-retry
      name: llm-retry

    - id: agent
      name: agent
    - id: agent-default-model
      name: agent-default-model
      config:
        provider: deepseek-official
        model: deepseek-flash
    - id: agent-loop
      name: agent-loop
    - id: tools
      name: tools
      config:
        mode: native
    - id: structured-output
      name: structured-output
    - id: system-prompt
      name: system-prompt
      config:
        includeHarnessIdentity: false
        includeRuntimeContext: false
        personaPrefix: You are a software engineer. Use the shell to do what is asked.
        personaSetting: SYSTEM_PROMPT

    - id: subprocess
      name: subprocess-local
    - id: sandbox
      name: sandbox-local
    - id: sandbox-policy
      name: sandbox-policy
      config:
        mode: danger-full-access
    - id: working-directory
      name: working-directory
    - id: tool-working-directory
      name: tool-working-directory
    - id: persistent-bash
      name: tool-bash-persistent
      config:
        timeoutMs: 300000
    - id: jobs
      name: jobs-local

    - id: attachment-local
      name: attachment-local
    - id: image-offload
      name: compaction-image-offload

    # Of the file tools only read_image is on, but a patch that adds another finds what it needs.
    - id: filesystem
      name: fs-local
    - id: tool-fs
      name: tool-fs
      config:
        read: false
        write: false
        edit: false

    - id: token-meter
      name: token-meter
    - id: compaction-basic
      name: compaction-basic
    - id: budget
      name: budget
