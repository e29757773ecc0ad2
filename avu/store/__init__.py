"""A model fitted to a user's table, which serves erasure requests and keeps receipts."""
