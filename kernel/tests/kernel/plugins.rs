use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;
use troupe_kernel::{Ctx, Definition, Error, Fault, Plugin, Row, Service, State};

use crate::support::{Journal, Outcome, kernel, row, running};

struct Clock(&'static str);

impl Service for Clock {
    const KEY: &'static str = "clock";
}

fn provider(name: &'static str, journal: &Journal) -> Row {
    let journal = journal.clone();
    row(name, move |ctx| {
        journal.track(ctx, name);
        Ok(ctx.provide(Arc::new(Clock(name)))?)
    })
}

fn user(journal: &Journal) -> Row {
    let journal = journal.clone();
    let start = move |ctx: &Ctx| {
        journal.track(ctx, &format!("user of {}", ctx.service::<Clock>()?.0));
        Ok(())
    };
    row("user", start).inject("clock")
}

#[tokio::test]
async fn a_plugin_follows_the_service_that_it_injects() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let rows = kernel.root().mount_all([user(&journal), provider("old", &journal)]).await?;
    assert_eq!(journal.take(), ["+old", "+user of old"]);

    rows[1].unload().await;
    assert_eq!(journal.take(), ["-user of old", "-old"]);
    assert_eq!(rows[0].cell().wait_for(|status| status.state == State::Pending).await.state, State::Pending);

    kernel.root().mount_all([provider("new", &journal)]).await?;
    running(rows[0].cell(), 0).await;
    assert_eq!(journal.take(), ["+new", "+user of new"]);
    Ok(())
}

#[tokio::test]
async fn an_isolated_group_has_a_service_of_its_own() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let inner = Journal::default();
    let group = Row::group("group", [user(&inner), provider("inner", &inner)]).isolate("clock");
    kernel.root().mount_all([provider("outer", &journal), group, user(&journal)]).await?;
    assert_eq!(inner.take(), ["+inner", "+user of inner"]);
    assert_eq!(journal.take(), ["+outer", "+user of outer"]);
    Ok(())
}

#[tokio::test]
async fn a_row_that_cannot_start_fails_the_boot_and_leaves_nothing() -> Outcome {
    let (kernel, journal) = (kernel()?, Journal::default());
    let stranded = kernel.root().mount_all([Row::group("group", [user(&journal)])]).await.err();
    assert_eq!(stranded, Some(Error::NeverActivated { rows: vec![("user".into(), vec!["clock".into()])] }));

    let twice = kernel.root().mount_all([provider("a", &journal), provider("b", &journal)]).await.err();
    assert!(
        matches!(&twice, Some(Error::Crashed { actor, cause }) if actor == "b" && cause.contains("`clock`")),
        "{twice:?}"
    );
    assert_eq!(kernel.root().cell().children(), []);
    assert!(kernel.root().service::<Clock>().is_err());
    Ok(())
}

#[test]
fn a_wrong_config_is_refused_with_its_path() {
    #[derive(Clone, Deserialize, JsonSchema)]
    struct Limits {
        #[serde(default, rename = "sizes")]
        _sizes: Vec<u8>,
    }

    impl Plugin for Limits {
        const NAME: &'static str = "limits";

        async fn start(self, _: Ctx) -> Result<(), Fault> {
            Ok(())
        }
    }

    let definition = Definition::of::<Limits>();
    assert_eq!(definition.row(json!({"sizes": [1, "two"]})).err().map(|error| error.path).as_deref(), Some("sizes[1]"));
    assert_eq!(definition.row(json!(null)).ok().as_ref().map(Row::id), Some("limits"));
}
