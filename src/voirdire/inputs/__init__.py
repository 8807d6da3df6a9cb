"""The documented import path of `ConsensusSettings`."""
