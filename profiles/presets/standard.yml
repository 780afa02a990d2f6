# Every tool of the profile, under its persona: nothing to add.
[]
