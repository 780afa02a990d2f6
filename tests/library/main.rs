//! Tests through the library, in this process. Only the model is scripted.

mod support;
