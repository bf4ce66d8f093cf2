"""The ops: public functions, and for each kind of call its checks, reference and plan."""
