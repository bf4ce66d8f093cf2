"""The stages that the templates share."""
