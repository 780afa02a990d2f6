# A fixed prompt and a shell, so that runs differ only by the model.
- id: persona
  name: persona
  config:
    prefix: You are a software engineer. Use the shell to do what is asked.
    complete: true
    includeRuntimeContext: false
- id: restrict-tools
  name: restrict-tools
  config:
    allow: [read_image, working_directory]
- id: persistent-bash
  name: tool-bash-persistent
