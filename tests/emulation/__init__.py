"""What stands in for a GPU in the tests. `docs/architecture.md` says what each part can and cannot show."""
