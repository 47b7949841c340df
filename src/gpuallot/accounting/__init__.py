"""The arithmetic and the stored form of the accounts: who held which cards, and for how long."""
