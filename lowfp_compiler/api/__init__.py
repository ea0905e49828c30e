"""What `import lowfp_compiler` offers."""
