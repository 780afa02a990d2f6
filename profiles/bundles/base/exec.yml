# Processes, the sandbox, approvals, the shell and jobs. See docs/sandbox.md.
- insert:
    - id: subprocess
      name: subprocess-local
    - id: sandbox
      name: sandbox-local
    - id: sandbox-policy
      name: sandbox-policy
    - id: approval
      name: user-approval
    - id: permission
      name: permission-presets
    - id: user-questions
      name: user-questions
    - id: tool-ask-user
      name: tool-ask-user
      # Enable it where the front end can put a question to a person.
      disabled: true
    - id: working-directory
      name: working-directory
    - id: tool-working-directory
      name: tool-working-directory
    - id: shell-env
      name: shell-env
    - id: bash-sandbox
      name: bash-sandbox
      config:
        timeoutMs: 60000
    - id: jobs
      name: jobs-local
    - id: tool-bash
      name: tool-bash
    - id: tool-jobs
      name: tool-jobs
