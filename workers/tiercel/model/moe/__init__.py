"""The mixture-of-experts layer, its router and its token dispatcher."""
