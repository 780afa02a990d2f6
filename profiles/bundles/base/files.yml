- insert:
    - id: fs-sandbox
      name: fs-sandbox
    - id: fs-observation-policy
      name: fs-observation-policy
    - id: tool-fs
      name: tool-fs
    - id: tool-fs-search
      name: tool-fs-search
    - id: tool-str-replace-editor
      name: tool-str-replace-editor
      # It does what tool-fs does. Enable it for a model that prefers this form.
      disabled: true
    - id: spill-local
      name: spill-local
    - id: spill-policy
      name: spill-policy
    - id: agent-instructions
      name: agent-instructions
