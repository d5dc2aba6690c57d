"""The dialect of Hugging Face: the Inference API, TGI, and the handlers written for them."""
