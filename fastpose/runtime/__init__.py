"""Back-end choice, and the loading of native code."""
