"""The broker's end of the line to the proxy's workers."""
