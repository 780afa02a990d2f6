# Workflow scripts. See docs/workflows.md.
- insert:
    - id: workflow-ptc
      name: workflow-ptc
      config:
        provider: spawn
    - id: tool-workflow
      name: tool-workflow
