# The profile's tools, and those with which an agent writes plugins for itself.
- id: tool-cordis
  name: tool-cordis
