//! Inputs too long for one thread's loop.
