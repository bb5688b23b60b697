"""The built-in back ends. The top level wires them in."""
