"""The runtime's Node Resource Interface, over our own ttrpc."""
