//! Tests through the real binary. Only the model is scripted.
