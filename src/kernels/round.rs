//! Rounds activations for the products that take them so.
