"""Graph breaks: which modules run in eager PyTorch, and how a graph calls them."""
