"""From a trainer to its replicas, by way of a folder or an object store. See docs/publishing.md."""
