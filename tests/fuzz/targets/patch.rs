#![no_main]

use troupe_profiles::Profile;

const BUNDLE: &str = "
- insert:
    - {id: shell, name: tool-bash, config: {timeoutMs: 1}}
    - {id: planning, name: 'cordis:group', group: true, config: [{id: plan, name: plan-mode}]}
";

// Expressions are loaded and never evaluated.
libfuzzer_sys::fuzz_target!(|yaml: &str| {
    let mut profile = Profile::empty("fuzz");
    profile.patch("bundle", BUNDLE).unwrap();
    match profile.patch("mine.yml", yaml) {
        Ok(()) => drop(profile.dump()),
        Err(problem) => assert!(problem.to_string().starts_with("mine.yml"), "an error names its file: {problem}"),
    }
});
