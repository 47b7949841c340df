"""`gpuallot ui`: serve the values of `views` to the page in `page/`, which only draws them."""
