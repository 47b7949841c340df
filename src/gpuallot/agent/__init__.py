"""The node daemon: it publishes the cards, checks each grant, and carries it out."""
